// Runs a program for which the kernel refuses what Linux 4.18 did not know, as on RHEL 8.
// Usage: as_linux_4_18 PROGRAM [ARG...]

#include <errno.h>
#include <linux/fcntl.h>
#include <linux/filter.h>
#include <linux/mman.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define UNLESS(test, value, skipped) BPF_JUMP(BPF_JMP | (test) | BPF_K, value, 0, skipped)
#define FAIL(error) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (error))

int main(int argc, char** argv) {
  struct sock_filter rules[] = {
      LOAD(nr),
      UNLESS(BPF_JGT, SYS_rseq, 1),
      FAIL(ENOSYS),

      UNLESS(BPF_JEQ, SYS_madvise, 3),
      LOAD(args[2]),
      UNLESS(BPF_JGT, MADV_KEEPONFORK, 1),
      FAIL(EINVAL),

      LOAD(nr),
      UNLESS(BPF_JEQ, SYS_fcntl, 5),
      LOAD(args[1]),
      UNLESS(BPF_JEQ, F_ADD_SEALS, 3),
      LOAD(args[2]),
      UNLESS(BPF_JSET, F_SEAL_FUTURE_WRITE, 1),
      FAIL(EINVAL),

      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  const struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
  if (argc > 1 && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
      prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0) {
    execv(argv[1], &argv[1]);
  }
  perror("as_linux_4_18");
  return 1;
}
