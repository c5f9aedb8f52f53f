"""Work that is spread over ranks: the ring and the quantized collectives."""
