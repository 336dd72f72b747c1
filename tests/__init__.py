import os

# PEFT imports bitsandbytes, which on some processors downloads this kernel from the hub. Finding none here, it goes on.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.path.dirname(__file__)}")
