# Arguments of Lightning's Trainer. trainer.max_epochs is an alias of recipe.epochs.
accelerator: auto  # a CUDA GPU where there is one, else the CPU
devices: 1  # of each run, on each of its nodes
num_nodes: 1  # more require torchrun, srun or hydra/launcher=submitit_slurm
precision: auto  # bf16 where the hardware has it; else fp16 on a GPU and fp32 on a CPU
strategy: auto  # DDP for more than one device; or a strategy's name, or a node with _target_
fast_dev_run: false  # run this many batches of each stage, and store no result
limit_train_batches: null  # batches in an epoch, or their fraction
check_val_every_n_epoch: 1  # the last epoch is always validated
sync_batchnorm: false
deterministic: null
profiler: null  # simple, advanced, pytorch, or a node with _target_
detect_anomaly: false
log_every_n_steps: 50

# Keys that are specific to pomona.
runs_per_gpu: null  # null is up to 4, as far as GPU memory, cores and memory allow
threads: null  # of each process; null divides the cores among the runs
workers: null  # data loader processes of each run; null is none on a CPU and up to 8 on a GPU
cuda_graphs: true  # on one CUDA GPU, replay each step as CUDA graphs
cpu_kernels: true  # on an x86 Linux CPU, train with the Numba kernels
augment_on_device: false  # keep the training images on the device and augment them there
