"""One line that guards a transformers `Trainer` or a Lightning `Trainer`. Neither library is imported here."""

from tensorsan.integrations._lightning import guard_lightning
from tensorsan.integrations._transformers import guard_trainer

__all__ = ["guard_lightning", "guard_trainer"]
