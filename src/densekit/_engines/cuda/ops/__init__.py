"""The GPU's side of `densekit.ops`. Importing it needs none of NVIDIA's packages."""
