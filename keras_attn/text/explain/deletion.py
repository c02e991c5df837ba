from keras_attn.text.explaining import faithfulness

__all__ = ["faithfulness"]
