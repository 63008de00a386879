"""Reproductions of the DEKL paper and of the supplement to the DKL paper."""
