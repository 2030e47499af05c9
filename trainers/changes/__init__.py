"""Makes the changes of a program or a hook take effect: rates, attributes and thawed layers."""
