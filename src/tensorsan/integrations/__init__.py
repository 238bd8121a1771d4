"""One line that guards a transformers `Trainer` or a Lightning `Trainer`. Neither library is imported here."""

from tensorsan.integrations._trainers import guard_trainer

__all__ = ["guard_trainer"]
