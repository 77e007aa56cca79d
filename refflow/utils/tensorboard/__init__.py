"""Writes logs that TensorBoard shows. It needs the `tensorboard` package, and Pillow for images."""

from tensorboard.summary.writer.record_writer import RecordWriter

from refflow.utils.tensorboard.writer import FileWriter, SummaryWriter

__all__ = ["FileWriter", "RecordWriter", "SummaryWriter"]
