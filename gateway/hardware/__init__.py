"""What shares hardware with what. Pure: no sockets and no clock."""
