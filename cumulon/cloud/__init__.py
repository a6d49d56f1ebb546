"""What talks to a cloud provider. It needs the extra `cumulon[aws]`."""
