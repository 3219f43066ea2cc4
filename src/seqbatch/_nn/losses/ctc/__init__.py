"""The CTC loss, as `masked_loss` gives it. A call goes loss.py → native.py or rows.py."""
