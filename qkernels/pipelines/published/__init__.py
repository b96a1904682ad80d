"""Facts from the MedMNIST and quaternion CNN papers."""
