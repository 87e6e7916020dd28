/* The PCI function that sysfs shows for each device. Programs tell devices apart, and place them, by it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { PCI_CONFIG_SIZE = 256 };

struct pci_name {
    char text[16];
};

/* The folder in /sys/devices of a root bus that holds only our functions: pci7572:00. */
struct pci_name pci_root_name(void);

/* The address of a device's function on that bus: 7572:00:01.0. */
struct pci_name pci_address(unsigned device_index);

/* False if the text cannot hold one of those names. Makes no system call. */
bool pci_may_be_named_in(const char *text);

/* Ours, or those of the imitated card. */
uint16_t pci_vendor(void);
uint16_t pci_device(void);

/* The class, subclass and programming interface. */
uint32_t pci_class(void);

/* The function's configuration space. */
void pci_config(uint8_t config[PCI_CONFIG_SIZE]);

/* Where the function's one memory region would be. Nothing is there, but ibdev2netdev matches devices by it. */
uint64_t pci_region_start(unsigned device_index);

/* The processors near the function, which are all that are online, as Linux's list and as its mask. */
void pci_local_cpu_list(char *text, size_t size);
void pci_local_cpu_mask(char *text, size_t size);
