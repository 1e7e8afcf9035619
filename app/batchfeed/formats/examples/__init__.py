"""TensorFlow's Example and SequenceExample messages."""
