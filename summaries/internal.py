"""What the other packages may use of this one beyond its documented API. It can change."""

from summaries.masking import MASK, mask_secrets
from summaries.preface import hparams_file

__all__ = ["MASK", "hparams_file", "mask_secrets"]
