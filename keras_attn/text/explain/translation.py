from keras_attn.text.explaining import for_replay
from keras_attn.text.explaining import translated as explain_batch

__all__ = ["explain_batch", "for_replay"]
