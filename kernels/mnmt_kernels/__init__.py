"""The kernels under mnmt: tensors in, tensors out. Private; the public interface is the `mnmt` package."""
