from keras_attn.text.explaining import classified as explain_batch

__all__ = ["explain_batch"]
