"""A GPU's decoding step in Triton: about six kernels a block, where the modules launch up to forty."""
