"""The TensorFlow backend of distcore."""
