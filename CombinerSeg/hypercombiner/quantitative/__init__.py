"""Compute quantitative images from arrays: ADC and high-b diffusion, PET SUV evidence, and DCE maps."""
