"""The launchers whose command lines become torchrun's: ``accelerate launch`` and ``deepspeed``."""
