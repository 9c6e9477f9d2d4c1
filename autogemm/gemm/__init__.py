"""What a GEMM is, as immutable values. Nothing here imports torch or needs CUDA."""
