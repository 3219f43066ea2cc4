"""Running an `nn.LSTM`, `GRU` or `RNN` over a batch, by one of several interchangeable routes."""
