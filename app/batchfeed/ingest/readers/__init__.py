"""TensorFlow's readers, which share the records of files among workers."""
