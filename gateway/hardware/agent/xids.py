"""What each Xid error means for a GPU. One that is not named here is serious."""

# A program's own errors, which NVIDIA's Kubernetes device plugin does not count against a GPU either.
HARMLESS = frozenset({13, 31, 43, 45, 68, 109})

# The others, by their immediate action in NVIDIA's Xid catalogue, for the H100 (121 is the GB200's):
# https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html
_RESTART_APP = {8, 11, 25, 32, 39, 40, 41, 60, 69, 70, 71, 72, 75, 76, 77, 80, 82, 83, 84, 85, 86, 88, 89, 94}
_RESTART_APP |= set(range(96, 106))
_IGNORE = {14, 37, 38, 44, 63, 66, 67, 92, 106, 107, 108, 121, 137, 141, 157}
RECOVERABLE = frozenset(_RESTART_APP | _IGNORE)

# No error of its own: the driver's verdict on what the card needs has changed, perhaps back to nothing.
RECOVERY_ACTION_CHANGED = 154
