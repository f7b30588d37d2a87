"""What a model is: the interface of every kind, and a dense network as steps."""
