"""Pure tensor functions: no weights, no state, any Keras backend."""
