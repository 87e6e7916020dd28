#include "os/system_call.h"

long (*system_call)(long number, ...) = syscall;
