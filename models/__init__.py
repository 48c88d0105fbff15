"""Sample models, built on either our layers or stock Flax's."""

from flax_xla_ops.models.mobilenet import MobileNet

__all__ = ["MobileNet"]
