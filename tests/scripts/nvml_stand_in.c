/* Two GPUs of 80 GiB, with NVML's functions and status codes. A test sets a value of GPU N by
   writing a number to the file $NVML_STAND_IN/N.NAME. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define GIB (1ULL << 30)
#define INDEX(handle) ((int)(intptr_t)(handle) - 1)

static long value(int gpu, const char *name, long usual) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d.%s", getenv("NVML_STAND_IN"), gpu, name);
    FILE *file = fopen(path, "r");
    if (file) {
        if (fscanf(file, "%ld", &usual) != 1) usual = 0;
        fclose(file);
    }
    return usual;
}

int nvmlInit_v2(void) {
    while (value(0, "hangs", 0)) usleep(10000);
    return value(0, "init_status", 0);
}

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "580.1");
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 2;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
    int status = value(index, "status", 0);
    if (!status) *handle = (void *)(intptr_t)(index + 1);
    return status;
}

int nvmlDeviceGetUUID(void *handle, char *text, unsigned size) {
    snprintf(text, size, "GPU-%d0ab", INDEX(handle));
    return 0;
}

int nvmlDeviceGetMemoryInfo(void *handle, unsigned long long memory[3]) {
    memory[0] = value(INDEX(handle), "total_gib", 80) * GIB;
    memory[2] = value(INDEX(handle), "used_gib", 0) * GIB;
    memory[1] = memory[0] - memory[2];
    return 0;
}

int nvmlDeviceGetComputeMode(void *handle, int *mode) {
    *mode = value(INDEX(handle), "mode", 0);
    return 0;
}

int nvmlDeviceGetTotalEccErrors(void *handle, int kind, int counter, unsigned long long *errors) {
    int status = value(INDEX(handle), "ecc_status", 0);
    if (!status) *errors = kind == 1 && counter == 0 ? value(INDEX(handle), "errors", 0) : 99;
    return status;
}

int nvmlDeviceGetRemappedRows(void *handle, unsigned *corrected, unsigned *uncorrected,
                              unsigned *pending, unsigned *failed) {
    *corrected = *uncorrected = *pending = 1;
    *failed = value(INDEX(handle), "remap_failed", 0);
    return 0;
}
