"""The parts of a transformer, for learning: BPE, masks, anatomy and a small encoder-decoder."""
