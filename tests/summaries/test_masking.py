"""Secrets in URLs and hparams."""

import pytest

from summaries import mask_urls, read_run
from tests.summaries.helpers import files


@pytest.mark.parametrize(
    "template",
    [
        "sftp://ada:{}@lab:22/run@2",
        "Cannot use 'ftp://ada:{}@lab', said ada@lab.",
        "simplecache::zip://a.txt::sftp://ada:{}@lab/a.zip",
        "from smb://ada:{0}@one/run to smb://ada@home:{0}@two/run",
    ],
)
@pytest.mark.parametrize("password", ["hunter2", "1234", "p@ss:w'rd", "a%2Fb", "#?!"])
def test_passwords_are_masked(template, password):
    assert mask_urls(template.format(password)) == template.format("***")


@pytest.mark.parametrize(
    "template",
    [
        "https://{}@example.org/repo",
        "https://example.org/a?sv=2020&sig={}&se=1",
        "url='https://example.org/a?X-Amz-Credential={0}&X-Amz-Signature={0}', 403",
        "https://example.org/a?access_token={0}&api_key={0}&max_tokens=5",
    ],
)
def test_tokens_and_signatures_are_masked(template):
    assert mask_urls(template.format("abc123")) == template.format("***")


@pytest.mark.parametrize("password", ["wJal/K7+MD", "two words", 'a"b'])
def test_a_password_that_should_have_been_escaped_is_masked_too(password):
    assert mask_urls(f"s3://id:{password}@bucket/run") == "s3://id:***@bucket/run"


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/run@2",
        "sftp://ada@lab:22/run@2",
        "abfs://container@account.dfs.core.windows.net/run",
        "http://[::1]:80/a@b",
        "Cannot use s3://bucket: ask ada@lab",
        '{"url":"http://lab:80","mail":"ada@lab"}',
        "sftp://ada:***@lab/run",
        "runs/a?key=1",
    ],
)
def test_text_without_secrets_stays_as_it_is(text):
    assert mask_urls(text) == text


def test_hparams_are_stored_without_their_secrets(writer):
    writer.hparams({"hub": {"api_key": "hunter2"}, "data": "ftp://a:hunter2@b", "max_tokens": 8})
    writer.flush()
    expected = {"hub.api_key": "***", "data": "ftp://a:***@b", "max_tokens": 8}
    assert read_run(writer.logdir).hparams == expected
    assert b"hunter2" not in files(writer.logdir)[0].read_bytes()
