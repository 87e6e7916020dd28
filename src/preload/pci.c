#include "preload/pci.h"

#include <ctype.h>
#include <endian.h>
#include <fcntl.h>
#include <linux/pci_regs.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/util.h"
#include "os/settings.h"
#include "os/sys.h"
#include "preload/real_file.h"
#include "verbs/profile.h"

/* Several programs keep a domain in 16 bits. All of these begin with DOMAIN_PREFIX. */
enum { FIRST_DOMAIN = 0x7572, LAST_DOMAIN = 0x757f };
#define DOMAIN_PREFIX "757"

/* The PCI ID list gives this vendor's number to nobody. A known one would send programs to that vendor's code. */
enum { OWN_VENDOR = 0x7572 };
enum { CLASS_ETHERNET = 0x020000, CLASS_INFINIBAND = 0x020700, CLASS_FABRIC = 0x020800 };
enum { MAX_CPUS = 8192, CPU_LIST_SIZE = 1024 };

static struct pci_name address_in(unsigned domain, unsigned device_index)
{
    struct pci_name name;
    snprintf(name.text, sizeof name.text, "%04x:00:%02x.0", (uint16_t)domain, (uint8_t)(device_index + 1));
    return name;
}

/* Hyper-V gives real functions arbitrary domains. */
static bool is_taken(unsigned domain)
{
    if (real_file_exists("/sys/devices/pci%04x:00", domain))
        return true;
    for (unsigned i = 0; i < MAX_DEVICES; i++)
        if (real_file_exists("/sys/bus/pci/devices/%s", address_in(domain, i).text))
            return true;
    return false;
}

static unsigned our_domain(void)
{
    static _Atomic unsigned chosen;
    if (!chosen) {
        unsigned domain = FIRST_DOMAIN;
        while (domain < LAST_DOMAIN && is_taken(domain))
            domain++;
        chosen = domain;
    }
    return chosen;
}

struct pci_name pci_root_name(void)
{
    struct pci_name name;
    snprintf(name.text, sizeof name.text, "pci%04x:00", (uint16_t)our_domain());
    return name;
}

struct pci_name pci_address(unsigned device_index)
{
    return address_in(our_domain(), device_index);
}

bool pci_may_be_named_in(const char *text)
{
    for (; (text = strstr(text, DOMAIN_PREFIX)); text++) {
        const char *last_digit = text + strlen(DOMAIN_PREFIX);
        if (*last_digit && strncmp(last_digit + 1, ":00", 3) == 0)
            return true;
    }
    return false;
}

uint16_t pci_vendor(void)
{
    uint64_t vendor = profile_get(PROFILE_VENDOR_ID);

    /* Some drivers report their PCI vendor's ID, and the others a longer one. */
    return vendor <= UINT16_MAX ? (uint16_t)vendor : OWN_VENDOR;
}

uint16_t pci_device(void)
{
    return (uint16_t)profile_get(PROFILE_PART_ID);
}

uint32_t pci_class(void)
{
    if (settings()->link == LINK_ROCE)
        return CLASS_ETHERNET;
    return settings()->link == LINK_IB ? CLASS_INFINIBAND : CLASS_FABRIC;
}

static void put_pair(uint8_t *at, uint32_t low, uint32_t high)
{
    uint32_t word = htole32(high << 16 | low);
    memcpy(at, &word, sizeof word);
}

void pci_config(uint8_t config[PCI_CONFIG_SIZE])
{
    memset(config, 0, PCI_CONFIG_SIZE);
    put_pair(config + PCI_VENDOR_ID, pci_vendor(), pci_device());
    put_pair(config + PCI_COMMAND, PCI_COMMAND_MEMORY | PCI_COMMAND_MASTER, 0);
    put_pair(config + PCI_CLASS_REVISION, 0, pci_class() >> 8);
    put_pair(config + PCI_SUBSYSTEM_VENDOR_ID, pci_vendor(), pci_device());
}

uint64_t pci_region_start(unsigned device_index)
{
    return (uint64_t)our_domain() << 32 | (uint64_t)device_index << 20;
}

static void read_cpu_list(const char *path, char *text, size_t size)
{
    int fd = (int)syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? 0 : sys_read(fd, text, size - 1);
    if (fd >= 0)
        sys_close(fd);
    if (length > 0)
        text[length] = '\0';
    else
        snprintf(text, size, "0-%ld\n", sysconf(_SC_NPROCESSORS_ONLN) - 1);
}

void pci_local_cpu_list(char *text, size_t size)
{
    read_cpu_list("/sys/devices/system/cpu/online", text, size);
}

/* Sets the bits of a list such as "0-3,8", and returns one more than the highest. */
static unsigned parse_cpu_list(const char *path, uint32_t words[MAX_CPUS / 32])
{
    char list[CPU_LIST_SIZE];
    unsigned count = 1;

    read_cpu_list(path, list, sizeof list);
    for (char *rest = list; isdigit((unsigned char)*rest); rest += strspn(rest, ",")) {
        unsigned long first = strtoul(rest, &rest, 10);
        unsigned long last = *rest == '-' ? strtoul(rest + 1, &rest, 10) : first;
        for (unsigned long cpu = first; cpu <= last && cpu < MAX_CPUS; cpu++) {
            words[cpu / 32] |= 1U << cpu % 32;
            count = (unsigned)cpu + 1;
        }
    }
    return count;
}

/* Linux prints a bit for each possible processor, in groups of 32 with the highest first. */
void pci_local_cpu_mask(char *text, size_t size)
{
    uint32_t words[MAX_CPUS / 32] = {0};
    unsigned bits = parse_cpu_list("/sys/devices/system/cpu/possible", words);
    memset(words, 0, sizeof words);
    parse_cpu_list("/sys/devices/system/cpu/online", words);

    for (size_t used = 0; bits && used < size;) {
        unsigned word = (bits - 1) / 32;
        int digits = (int)(bits - 32 * word + 3) / 4;
        used += (size_t)snprintf(text + used, size - used, "%0*x%s", digits, words[word], word ? "," : "\n");
        bits = 32 * word;
    }
}
