"""Networks composed from layers, with Keras's names and weight layouts."""
