// SPDX-License-Identifier: MIT OR GPL-2.0-only
// A kernel module: a live patch that replaces the text of /proc/cmdline.
#include <linux/livepatch.h>
#include <linux/module.h>
#include <linux/seq_file.h>

static int show(struct seq_file *file, void *unused)
{
	seq_puts(file, "patched\n");
	return 0;
}

static struct klp_func functions[] = { { .old_name = "cmdline_proc_show", .new_func = show }, {} };
static struct klp_object objects[] = { { .funcs = functions }, {} };
static struct klp_patch patch = { .mod = THIS_MODULE, .objs = objects };

static int start(void)
{
	return klp_enable_patch(&patch);
}

static void stop(void)
{
}

module_init(start);
module_exit(stop);
MODULE_LICENSE("Dual MIT/GPL");
MODULE_INFO(livepatch, "Y");
