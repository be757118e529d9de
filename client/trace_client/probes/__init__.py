"""Instruments PyTorch. Each probe can be installed and removed, and leaves nothing behind."""
