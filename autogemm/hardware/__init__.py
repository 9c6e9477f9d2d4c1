"""The machine: architectures, the devices that are here, their driver, and the host's memory."""
