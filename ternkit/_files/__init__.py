"""Model files: neuralnet.cpp's container, in its plain form and in ours. See docs/file-format.md."""
