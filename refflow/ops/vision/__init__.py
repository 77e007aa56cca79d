"""The ops of object detection, which torchvision compiles: `refflow.vision`."""
