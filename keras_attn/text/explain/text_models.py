from operator import call as explain

__all__ = ["explain"]
