/* This process's objects as Linux's resource tracking lists them. These need the control lock. */
#pragma once

#include "diag/resources.h"
#include "verbs/device.h"

/* Adds those of one device to the list. False if there is no memory. */
typedef bool resource_lister(struct device *device, struct resources *list);

resource_lister resources_of_device;

/* The connection manager's IDs are listed by this from now on. */
void resources_set_id_lister(resource_lister *lister);

/* The number by which the device knows the object with this handle. */
uint32_t resource_number(uint32_t handle);
