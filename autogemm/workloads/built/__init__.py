"""Models that their own library builds from a config, on the meta device. These import torch."""
