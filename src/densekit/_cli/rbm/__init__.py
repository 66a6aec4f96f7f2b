"""`densekit rbm`."""
