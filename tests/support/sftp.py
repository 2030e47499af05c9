"""A real SFTP server on loopback, which serves one temporary folder: the `sftp` fixture."""

import asyncio
import threading

import pytest


@pytest.fixture
def sftp(tmp_path_factory, monkeypatch):
    """The URL of an empty folder."""
    asyncssh, fsspec = pytest.importorskip("asyncssh"), pytest.importorskip("fsspec")
    pytest.importorskip("paramiko")
    root = tmp_path_factory.mktemp("sftp")

    class Server(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return password == "made-up"

    async def listen():
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=Server,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=root),
        )

    # The client is to try none of the user's own keys.
    login = {"password": "made-up", "allow_agent": False, "look_for_keys": False}
    monkeypatch.setitem(fsspec.config.conf, "sftp", login)
    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(listen())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield f"sftp://test@127.0.0.1:{server.get_port()}"
    loop.call_soon_threadsafe(server.close)  # The loop lives on, for clients that are left open.
    fsspec.get_filesystem_class("sftp").clear_instance_cache()
