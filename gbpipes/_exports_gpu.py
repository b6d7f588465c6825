from gbpipes.training.capture import capture

__all__ = ["capture"]
