""".npy and .npz."""
