#include "transport/short_copy.h"

#if SHORT_COPY_SIZE

/* The linker gives a section's bounds these names. */
extern const char short_copy_start[] __asm__("__start_uroce_short_copy") __attribute__((visibility("hidden")));
extern const char short_copy_end[] __asm__("__stop_uroce_short_copy") __attribute__((visibility("hidden")));

/* It leaves the stack alone, so any of its instructions can be followed by `fail`. The odd bytes go first. */
__attribute__((naked, noinline, section("uroce_short_copy"))) bool short_copy(void *to, const void *from, size_t size)
{
    __asm__("   xor %ecx, %ecx\n"
            "   test $7, %dl\n"
            "   jnz 3f\n"
            "1: cmp %rdx, %rcx\n"
            "   je 4f\n"
            "2: mov (%rsi,%rcx), %rax\n"
            "   mov %rax, (%rdi,%rcx)\n"
            "   add $8, %rcx\n"
            "   cmp %rdx, %rcx\n"
            "   jne 2b\n"
            "4: mov $1, %eax\n"
            "   ret\n"
            "3: mov (%rsi,%rcx), %al\n"
            "   mov %al, (%rdi,%rcx)\n"
            "   inc %ecx\n"
            "   mov %edx, %eax\n"
            "   sub %ecx, %eax\n"
            "   test $7, %al\n"
            "   jnz 3b\n"
            "   jmp 1b\n");
}

__attribute__((naked)) static void fail(void)
{
    __asm__("xor %eax, %eax; ret");
}

uintptr_t short_copy_recovery(uintptr_t instruction)
{
    return instruction >= (uintptr_t)short_copy_start && instruction < (uintptr_t)short_copy_end ? (uintptr_t)fail : 0;
}

#else

uintptr_t short_copy_recovery(uintptr_t instruction)
{
    return 0;
}

#endif
