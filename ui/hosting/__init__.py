"""Server settings, file storage, ZeroGPU support and deployment."""
