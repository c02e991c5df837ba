"""`python -m keras_attn` is the `keras-attn` command."""

from keras_attn_command import main

if __name__ == "__main__":
    main()
