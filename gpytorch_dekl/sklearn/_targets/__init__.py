"""From the latent function to the distribution of the target, and the code that fits each step."""
