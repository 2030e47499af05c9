from checkpointing.state.inventory import Inventory, unwrap  # noqa: F401
