"""The frozen description of a step, which engines interpret or compile."""
