"""What the other packages may use of this one beyond its documented API. It can change."""

from summaries.masking import MASK, mask_secrets

__all__ = ["MASK", "mask_secrets"]
